"""What a user asks for by command, outside any plan: archiving one path, pinning and undeleting."""
