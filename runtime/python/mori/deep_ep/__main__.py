"""Choose what `import deep_ep` gives in this Python environment."""

import argparse
import sysconfig
from pathlib import Path

_ALIAS = Path(__file__).resolve().with_name("alias")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mori.deep_ep", description=__doc__)
    parser.add_argument(
        "action",
        choices=("enable", "disable", "path"),
        help="enable: give mori's in every new process, also if DeepEP is installed; "
        "disable: undo that; path: print a folder that does the same in PYTHONPATH",
    )
    action = parser.parse_args().action
    hook = Path(sysconfig.get_path("purelib")) / "mori_deep_ep.pth"
    try:
        if action == "enable":
            # A plain folder in a .pth file would come after an installed DeepEP.
            hook.write_text(f"import sys; sys.path.insert(0, {str(_ALIAS)!a})\n")
            print(f"import deep_ep now gives mori.deep_ep, through {hook}")
        elif action == "disable":
            hook.unlink(missing_ok=True)
            print(f"there is no {hook} now")
        else:
            print(_ALIAS)
    except OSError as error:
        parser.exit(1, f"{parser.prog}: {error}; PYTHONPATH={_ALIAS} needs no file written\n")


if __name__ == "__main__":
    main()
