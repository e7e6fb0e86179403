"""Networks as BIF and XMLBIF files."""
