"""The prefill kernel for sm_90, in Triton's Gluon dialect."""
