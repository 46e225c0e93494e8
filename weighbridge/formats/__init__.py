"""All that Weighbridge knows of formats. The rest of the library goes through `registry`."""
