"""SGLang's own layer classes, routed through the entry point."""

from tests.support.helpers import script


def test_without_the_variable_the_plugin_is_loaded_and_does_nothing():
    source = """
        import json, sys
        from sglang.srt.plugins import HookRegistry, load_plugins
        load_plugins()
        print(json.dumps([sorted({"hal_route", "hal", "ops"} & set(sys.modules)), list(HookRegistry._hooks)]))
    """
    assert script(source) == [["hal_route"], []]
