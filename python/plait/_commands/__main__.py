import sys

from plait._commands import inspect, plan

if __name__ == "__main__":
    {"plan": plan.main, "inspect": inspect.main}[sys.argv[1]](sys.argv[2:])
