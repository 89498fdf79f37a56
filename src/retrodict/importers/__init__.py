"""Problems in other fields' formats, translated to our own. No text from their files is run as code."""
