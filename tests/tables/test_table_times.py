import datetime as dt

import numpy as np
import pytest
from numpy.testing import assert_allclose

from retrodict.errors import ProblemError
from retrodict.tables import read_table


def times(cells, **options):
    return read_table({"when": cells}, ["when"]).times("when", **options)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["2024-02-28", "", "2024-03-01"], {}, [0, np.nan, 2]),
        (["2024-01-02T06:00"], {"since": dt.date(2024, 1, 1), "unit": "hour"}, [30]),
        (["01/02/2024", "13/02/2024"], {"since": "2024-02-01"}, [0, 12]),
        (["01/02/2024", "1/13/2024"], {"since": "2024-01-01"}, [1, 12]),
        (["01/02/2024", "01/03/2024"], {"format": "%d/%m/%Y"}, [0, 29]),
        (["01/02/2024", "01/03/2024"], {"format": "%m/%d/%Y", "since": "01/01/2024"}, [1, 2]),
        (["01.02.2024 12:00", "02.02.2024 00:00"], {}, [0, 0.5]),
        (["5 Jan 2024", "5 May 2024"], {}, [0, 121]),
        (["5 May 2024", "5 June 2024"], {}, [0, 31]),
        (["Fri, Jan 5, 2024 12:00 AM", "Sat, Jan 6, 2024 12:00 PM"], {}, [0, 1.5]),
        (["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"], {"unit": "h", "since": dt.date(2024, 3, 31)}, [1, 2]),
        (["9:30", "2:15 pm"], {"since": dt.time(9), "unit": "minutes"}, [30, 315]),
        (["0:00:10", "26:00:00,5"], {"since": "0:00", "unit": "s"}, [10, 93600.5]),
        (["0:00:00", "20:00:00", "0:00:00"], {"unit": "h"}, [0, 20, 0]),
        (["23:00", "1:00"], {"unit": "h", "format": "%H:%M"}, [0, -22]),
        (["05:30", "59:00"], {"format": "%M:%S", "unit": "s"}, [0, 3210]),
        (["05:30", "14:30"], {"since": dt.time(), "unit": "hour"}, [5.5, 14.5]),
        (["2024-07-01T00:00+02:00", "2024-01-02T00:00+01:00"], {"since": "2024-01-01", "unit": "h"}, [4367, 24]),
        (np.array([-1500, 0, 250], "m8[ns]"), {"unit": "ms", "since": dt.time()}, [-15e-4, 0, 25e-5]),
        (np.array([100, 1700], "M8[ns]"), {"unit": "ms"}, [0, 16e-4]),
        ([20240101, 20240201], {}, [0, 31]),
        (np.array(["2024-01-01", "NaT", "2024-01-08"], "M8[ns]"), {"unit": "week"}, [0, np.nan, 1]),
        (np.array([-30, 90, 100_000], "m8[s]"), {"unit": "s", "since": dt.time()}, [-30, 90, 100_000]),
    ],
)
def test_elapsed_time(cells, options, expected):
    assert_allclose(times(cells, **options), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["01/01/2024", "01/02/2024"], {}, r'row 2.*ambiguous.*format = "%d/%m/%Y"'),
        (["13/02/2024", "02/13/2024"], {}, "row 2.*not written like"),
        (["2024-02-28", "2024-02-30"], {}, "row 2"),
        (["2024-02-28", "soon"], {"format": "%Y-%m-%d"}, "row 2.*does not fit"),
        (["23:50", "00:10"], {}, "row 2.*next day"),
        (["00:30", "05:30"], {"since": dt.time(), "unit": "s"}, 'hours or minutes.*"%M:%S"'),
        (["10:00", "45:30"], {}, "hours or minutes"),
        (["2024-01-01T00:00Z", "2024-01-02T00:00"], {}, "row 2.*time zone"),
        ([45296, 45297], {}, "is a number"),
        (["2024-01-01"], {"unit": "dya"}, "Did you mean 'day'"),
        (["2024-01-01"], {"since": dt.time(9)}, "has no date"),
        (["2024-01-01"], {"since": "01/02/2024"}, "is not clear"),
    ],
)
def test_doubtful_times_are_refused(cells, options, message):
    with pytest.raises(ProblemError, match=message):
        times(cells, **options)


@pytest.mark.parametrize(("since", "reported"), [("2024-01-01", True), ("2024-01-01T00:00-05:00", False)])
def test_a_zone_lent_to_the_origin_is_reported(since, reported):
    table = read_table({"when": ["2024-01-01T12:00-05:00"]}, ["when"])
    assert table.times("when", since=since) == [0.5]
    assert any("since = 2024-01-01T00:00:00-05:00" in caution for caution in table.cautions) == reported
