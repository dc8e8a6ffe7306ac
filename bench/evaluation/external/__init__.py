"""Loading, checking and scoring models outside a training job."""
