RATE = 0.1
AUGMENT = ["flip"]
PATHS = {"data": "data", "output": "runs"}
