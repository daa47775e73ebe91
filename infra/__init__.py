"""What stages run on: settings, the bus, the stage runtime, the broker and the supervisor."""
