from scripts.choosing import PAGE, page


def test_the_table_is_current():
    assert "| FP8<br>" in PAGE.read_text(encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make choosing`"
