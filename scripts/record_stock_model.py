"""Record the code in gptcli/model/ as the stock model, which the C++ kernels and the exporters implement.

Run this after changing the module and those together, and then run the tests that compare them.
With `--check` it writes nothing, and fails if the record is out of date.
"""

import json
import sys

from gptcli.model import edits

if __name__ == "__main__":
    record = json.dumps(edits.fingerprints(), indent=2) + "\n"
    if "--check" not in sys.argv:
        edits.STOCK_FILE.write_text(record)
    elif edits.STOCK_FILE.read_text() != record:
        sys.exit("gptcli/model/ has changed. If the fast paths follow, run scripts/record_stock_model.py")
