kind: muon
