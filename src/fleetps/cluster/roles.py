from fleetps.launch.ranks import PaddleCloudRoleMaker as PaddleCloudRoleMaker
from fleetps.launch.ranks import Rank
from fleetps.launch.ranks import Role as Role
from fleetps.launch.ranks import UserDefinedRoleMaker as UserDefinedRoleMaker

Place = Rank
