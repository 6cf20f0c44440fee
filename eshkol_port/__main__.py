from eshkol_port.cli import main

raise SystemExit(main())
