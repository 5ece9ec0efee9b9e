level: phases
