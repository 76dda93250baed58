"""What every other folder needs: array types, errors, rounding, the clock, options and files."""

import time

#: A source file that was written after this moment may differ from the code in memory.
IMPORTED_AT = time.time()
