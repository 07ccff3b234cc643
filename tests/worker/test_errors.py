from milepost.errors import Corrupt, Full


def test_a_reason_does_not_depend_on_the_name_of_a_class():
    class AnyName(Corrupt):
        pass

    assert AnyName().reason == "Corrupt"
    assert Full().reason == "Unavailable"
