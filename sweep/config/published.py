"""The `published` section of a config."""

from collections.abc import Sequence

from analysis.metrics.published import FILTER_COLUMNS, LABEL_COLUMN, MEASURE_COLUMNS, parse_published_table
from analysis.storage.errors import ResultsError
from attacks import ATTACKS, Attack
from attacks.core.errors import InputError
from attacks.core.settings import get_allowed_types
from sweep.validation import SettingsModel, create_unknown_name_error, define_field


class PublishedSettings(SettingsModel):
    """Results from a paper, which the report compares with those of the sweep."""

    paper: str = define_field(description="The citation, and the models and data that the results were measured on")
    table: str = define_field(description="The published results, as CSV text")

    def check_table(self, attacks: Sequence[Attack]) -> None:
        """Check that the table parses and has only known columns.

        Args:
            attacks: The attacks of the sweep. Their settings are valid columns, as are those of all built-in attacks.

        Raises:
            InputError: The table is malformed, or has an unknown column.
        """
        try:
            columns = parse_published_table(self.table).columns
        except ResultsError as error:
            raise InputError(str(error)) from None
        attack_classes = dict.fromkeys([*ATTACKS.values(), *map(type, attacks)])
        setting_names = [name for attack_class in attack_classes for name in get_allowed_types(attack_class)]
        valid_columns = dict.fromkeys([LABEL_COLUMN, *MEASURE_COLUMNS, *FILTER_COLUMNS, *setting_names])
        for column in columns:
            if column not in valid_columns:
                raise create_unknown_name_error("column", column, valid_columns)
