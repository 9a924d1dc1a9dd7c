import sys

from kernels_py._cli import main

sys.exit(main())
