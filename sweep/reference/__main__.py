"""Print docs/reference.md."""

from sweep.reference.settings import format_settings_reference

if __name__ == "__main__":
    print(format_settings_reference())
