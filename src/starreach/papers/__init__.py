"""The experiments of the two papers that starreach implements, on the bundled models."""
