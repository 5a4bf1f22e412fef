from fslkit.cli import main

raise SystemExit(main())
