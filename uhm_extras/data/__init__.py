"""From files, arrays and simulators to a uhm.Dataset."""
