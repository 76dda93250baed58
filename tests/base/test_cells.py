from itertools import product

import pytest

from starreach.base.errors import InputError
from starreach.base.tables import Cells, is_number


def test_numbers_are_the_texts_that_is_number_accepts():
    short = ("".join(each) for n in range(5) for each in product("-+−.,1eE_ ", repeat=n))
    for text in [*short, "nan", "inf", "-Infinity", "0x1", "-1.5e+10"]:
        cells = Cells(["2", text], [1, 2])
        if is_number(text):
            assert cells.numbers().tolist() == [2, float(text.replace("−", "-").replace(",", "."))]
        else:
            with pytest.raises(InputError, match=r"^line 2 has"):
                cells.numbers()
