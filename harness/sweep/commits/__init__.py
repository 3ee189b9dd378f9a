"""Find the commit that broke a test or a metric."""
