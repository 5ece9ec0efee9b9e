level: detailed
