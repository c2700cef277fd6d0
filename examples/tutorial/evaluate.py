"""A stand-in for an evaluation job: python evaluate.py OUTPUT [THRESHOLD]"""

import json
import random
import sys
import uuid

threshold = float(sys.argv[2]) if len(sys.argv) > 2 else 0.5
predictions = [
    {"id": name, "score": score + random.uniform(0, 1e-7), "positive": score > threshold}
    for name, score in {"ant": 0.9, "bee": 0.55, "cat": 0.1}.items()
]
# As with parallel workers, the order differs from run to run.
random.shuffle(predictions)
with open(sys.argv[1], "w") as file:
    json.dump({"run": str(uuid.uuid4()), "predictions": predictions}, file, indent=2)
