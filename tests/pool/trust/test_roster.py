import random

import pytest

from edgeserve.pool.trust.identity import issuer_from, new_identity
from edgeserve.pool.trust.roster import Roster


def pair(one, other):
    one, other = one.admitting(other.own.certificate, "other"), other.admitting(one.own.certificate, "one")
    return one.merged(other.statements), other.merged(one.statements)


def pool(count):
    """Each has been invited by the one before, and all have heard everything."""
    rosters = [Roster(new_identity())]
    for _ in range(count - 1):
        rosters[-1:] = pair(rosters[-1], Roster(new_identity()))
    return [roster.merged(rosters[-1].statements) for roster in rosters]


def ids(*rosters):
    return {roster.own.id for roster in rosters}


def test_a_chain_of_invitations_makes_one_pool():
    rosters = pool(5)
    for roster in rosters:
        assert roster.members.keys() == ids(*rosters) - ids(roster)


def test_statements_of_strangers_and_altered_ones_count_for_nothing():
    a, b, c = pool(3)
    stranger = Roster(new_identity()).admitting(a.own.certificate, "a").revoking(b.own.id)
    claimed = [each.model_copy(update={"author": c.own.id}) for each in stranger.statements]
    turned = c.revoking(stranger.own.id).statements[-1].model_copy(update={"subject": b.own.id})
    assert a.merged([*stranger.statements, *claimed, turned]) is a


def test_a_member_cannot_slip_in_another_certificate():
    a, b = pool(2)
    other, issuer = new_identity(), issuer_from(bytes(32))
    honest = next(each for each in b.admitting(other.certificate, "c").statements if each.subject == other.id)
    for certificate in ["", "garbage", other.vouched_by(issuer).certificate, issuer.certificate]:
        assert a.merged([b._signed(honest.model_copy(update={"certificate": certificate}))]) is a
    assert other.id in a.merged([honest]).members


def test_what_a_forgotten_node_signs_is_void_whichever_is_heard_first():
    a, gone, c, away = pool(4)
    a = a.revoking(gone.own.id)
    gone, newcomer = pair(gone.revoking(c.own.id), Roster(new_identity()))
    assert a.merged(gone.statements) is a
    misled = away.merged(gone.statements)
    assert misled.members.keys() == ids(a, gone, newcomer)
    assert misled.merged(a.statements).members.keys() == ids(a, c)
    assert a.merged(misled.statements) is a


def test_a_forgotten_node_cannot_forget_the_one_that_forgot_it():
    a, gone, c = pool(3)
    c = c.merged(a.revoking(gone.own.id).statements).merged(gone.revoking(a.own.id).statements)
    assert c.members.keys() == ids(a)


def test_a_forgotten_key_cannot_be_admitted_again_and_stays_out_when_its_revoker_goes():
    a, gone, c, d = pool(4)
    c = c.merged(a.revoking(gone.own.id).statements).admitting(gone.own.certificate, "back").revoking(a.own.id)
    assert d.merged(c.statements).members.keys() == ids(c)


def test_those_who_joined_through_a_node_stay_when_it_leaves():
    a, b, c = pool(3)
    assert a.merged(b.revoking(b.own.id).statements).members.keys() == ids(c)


@pytest.mark.parametrize("seed", range(10))
def test_members_agree_once_they_have_talked_whatever_the_forgotten_do(seed):
    chance = random.Random(seed)
    rosters = dict(enumerate(pool(6)))
    loyal, forgotten = [0, 1, 2, 3], [4, 5]
    for index in forgotten:
        rosters[0] = rosters[0].revoking(rosters[index].own.id)
    for _ in range(25):
        one, other = chance.sample(sorted(rosters), 2)
        if (action := chance.random()) < 0.2 and one != 0:
            new = len(rosters)
            rosters[one], rosters[new] = pair(rosters[one], Roster(new_identity()))
            (loyal if one in loyal else forgotten).append(new)
        elif action < 0.5 and one in forgotten and other in loyal[1:]:
            rosters[one] = rosters[one].revoking(rosters[other].own.id)
        elif rosters[other].own.id in rosters[one].members:
            rosters[one] = rosters[one].merged(rosters[other].statements)
    for _ in loyal:
        for one in loyal:
            for other in loyal:
                if rosters[other].own.id in rosters[one].members:
                    rosters[one] = rosters[one].merged(rosters[other].statements)
    for index in loyal:
        assert rosters[index].members.keys() == ids(*(rosters[each] for each in loyal if each != index))
