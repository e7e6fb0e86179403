"""Looking into a model: its summary, and checks of its gradients."""
