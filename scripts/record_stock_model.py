"""Record the code in gptcli/model/ as the stock model, which the C++ kernels and the exporters implement.

Run this after changing the module and those together, and then run the tests that compare them.
With `--check` it writes nothing, and fails if a recorded file has changed. A new mixer's file is no change.
"""

import json
import sys

from gptcli.model import edits

if __name__ == "__main__":
    now = edits.fingerprints()
    if "--check" not in sys.argv:
        edits.STOCK_FILE.write_text(json.dumps(now, indent=2) + "\n")
    elif any(now.get(name) != hashes for name, hashes in json.loads(edits.STOCK_FILE.read_text()).items()):
        sys.exit("gptcli/model/ has changed. If the fast paths follow, run scripts/record_stock_model.py")
