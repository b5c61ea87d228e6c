"""The cached stages. Each is a frozen record of its inputs, and can reach neither the store nor the project."""
