"""The Django project that the tests run, in the pytest process and under real servers."""
