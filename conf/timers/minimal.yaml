level: minimal
