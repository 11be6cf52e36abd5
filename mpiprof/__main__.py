from mpiprof.cli.main import main

raise SystemExit(main())
