"""What every other folder needs: types, errors, rounding, compilation and the clock."""

import time

#: A source file that was written after this moment may differ from the code in memory.
IMPORTED_AT = time.time()
