"""Models whose matrices stay quantized in memory."""
