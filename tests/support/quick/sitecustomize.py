"""On the path of the interpreters that the tests start, of which there are over two hundred."""

import quick_start

quick_start.shorten()
