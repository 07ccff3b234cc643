"""The subcommands of `milepost`. Each module is named after the commands that it holds."""
