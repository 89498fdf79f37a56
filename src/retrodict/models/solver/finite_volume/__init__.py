"""Cell-centred finite volumes on boxes, for steady equations and for those in time."""
