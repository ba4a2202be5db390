import sys

from fastproto.driver.cli import main

sys.exit(main())
