"""Buckets and densities that are chosen from measurements, as in MG-WFBP and OMGS-SGD (Shi et al.)."""
