"""The layouts of GPTQ and AWQ, which store `qweight`, `qzeros` and `scales` as [in, out]."""
