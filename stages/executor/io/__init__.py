"""The executor's end of the bus. `engine_thread` steps the engine. All the rest runs on `bus_thread`."""
