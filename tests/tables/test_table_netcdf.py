"""NetCDF-4 files, whose stored numbers are not their values."""

import h5netcdf
import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from retrodict.errors import ProblemError
from retrodict.tables import MissingColumn, read_table

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(stored, wanted=("y",), **attributes):
        with h5netcdf.File(tmp_path / "data.nc", "w") as file:
            file.dimensions = {"t": len(stored), "station": len(stored)}
            variable = file.create_variable("y", ("t",), data=stored, fillvalue=attributes.pop("_FillValue", None))
            variable.attrs.update(attributes)
            file.create_variable("height", ("station",), float)
            file.create_variable("grid", ("t", "station"), float)
        return read_table(tmp_path / "data.nc", wanted)

    return read


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.int16([4, -1, 30000]), {"scale_factor": 0.25, "add_offset": 10, "_FillValue": -1}, [11, NAN, 7510]),
        (np.int16([3]), {"scale_factor": np.float32(0.1)}, [0.3]),
        (np.int16([1, -8, -9]), {"missing_value": np.int16([-8, -9])}, [1, NAN, NAN]),
        (np.float32([1, 1e20]), {"missing_value": 1e20}, [1, NAN]),
        (np.int8([1, -2, -1]), {"_Unsigned": "true", "_FillValue": -1}, [1, 254, NAN]),
        (np.uint8([1, 254]), {"_Unsigned": "false"}, [1, -2]),
        (np.int16([-10]), {"_Unsigned": "true", "valid_range": np.int16([0, -6])}, [65526]),
        (np.int16([100]), {"add_offset": 200.0, "valid_range": [250.0, 350.0]}, [300]),
        (np.float64([1, -9]), {"valid_min": 0, "_FillValue": -9}, [1, NAN]),
        (np.float32([1, 9.96921e36]), {}, [1, NAN]),
        (np.float64([1, 2]), {"units": "days"}, [1, 2]),
    ],
)
def test_stored_numbers_are_decoded(read, stored, attributes, expected):
    assert_allclose(read(stored, **attributes).numbers("y"), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("attributes", "since", "hours"),
    [
        ({"units": "days since 2020-2-28"}, "2020-03-01", [-48, NAN, 24]),
        ({"units": "minutes since 2020-03-01 06:00:00 -6:00", "scale_factor": 10}, "2020-03-01", [12, NAN, 12.5]),
        ({"units": "hours since 1500-01-01", "calendar": "proleptic_gregorian"}, "1500-01-01", [0, NAN, 3]),
        ({"units": "days", "dtype": "timedelta64[ns]"}, "0:00:00", [0, NAN, 72]),
    ],
)
def test_times(read, attributes, since, hours):
    table = read(np.int32([0, -1, 3]), _FillValue=-1, **attributes)
    assert_allclose(table.times("y", since=since, unit="hour"), hours)
    with pytest.raises(ProblemError, match="is a date or time"):
        table.numbers("y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "row 2, which is NetCDF's default fill value"),
        ({"_FillValue": 0, "valid_min": 0}, "row 2, which is outside its valid_min"),
        ({"_FillValue": -32767, "valid_range": np.int16([0, 4])}, "row 1, which is outside its valid_range"),
        ({"_FillValue": 0, "units": "months since 2020-01-01"}, "Gregorian"),
        ({"_FillValue": 0, "units": "days since 2020-01-01", "calendar": "noleap"}, "noleap"),
        ({"_FillValue": 0, "units": "hours since 0001-01-01"}, "Gregorian"),
        ({"wanted": ["y", "height"]}, "another dimension"),
        ({"wanted": ["grid"]}, r"shape \(2, 2\)"),
    ],
)
def test_doubtful_variables_are_refused(read, options, message):
    with pytest.raises(ProblemError, match=message):
        read(np.int16([5, -32767]), **options).numbers("y")


def test_only_variables_along_the_same_dimension_are_columns(read):
    assert read(np.ones(2)).headers == ["y"]
    with pytest.raises(MissingColumn):
        read(np.ones(2), ["t", "y"])


def test_an_attribute_of_the_type_that_damaged_text_has_is_refused(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["y"], units = [1.0], np.empty(1, h5py.vlen_dtype(np.uint8))
        units[0] = np.uint8([115])
        file["y"].attrs["units"] = units
    with pytest.raises(ProblemError, match="units of /y is damaged"):
        read_table(tmp_path / "data.h5", ["y"])
