"""Assignment of labels to pixels, and the display colours of labels."""
