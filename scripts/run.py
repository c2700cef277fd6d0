"""Run json-regress from this checkout, setting up its environment first. Arguments are passed on."""

import sys

from environment import hand_over, prepare

if __name__ == "__main__":
    sys.exit(hand_over(prepare(), "-P", "-m", "json_regress", *sys.argv[1:]))
