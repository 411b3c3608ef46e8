from pathlib import Path

# Released fixtures name the modules `tests.store.jobs` and `tests.durable.test_hand_off`.
__path__.append(str(Path(__file__).with_name("compatibility") / "stored_modules"))
