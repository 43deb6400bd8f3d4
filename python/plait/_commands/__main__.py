import sys

from plait._commands import export, inspect, plan

if __name__ == "__main__":
    {"export": export, "inspect": inspect, "plan": plan}[sys.argv[1]].main(sys.argv[2:])
