"""Work built on fitting: simulate, compare, suggest, calibrate and sweep."""
