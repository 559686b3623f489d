"""The token ids that calibration and the choice of formats learn from."""
