level: trace
