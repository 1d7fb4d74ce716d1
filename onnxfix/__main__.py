from onnxfix._cli.main import main

raise SystemExit(main())
