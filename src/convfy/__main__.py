from convfy.cli import main

raise SystemExit(main())
