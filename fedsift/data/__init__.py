"""From files to samples: the site forms, publishers' layouts, splits and checks."""
